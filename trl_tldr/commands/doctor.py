"""`doctor`: the command that checks each fast path on this machine."""

import argparse
import json
from typing import Any

from trl_tldr.libraries import load_libraries


def add_to(commands: Any) -> None:
    doctor = commands.add_parser("doctor", help="check and time each fast path here; paste this into a bug report")
    doctor.add_argument("model", nargs="?", help="a language model's folder or Hub id; default: a small random one")
    doctor.add_argument("--json", action="store_true", help="print one JSON object")
    doctor.set_defaults(action=_doctor)


def _doctor(args: argparse.Namespace) -> int:
    load_libraries()
    from trl_tldr.models.doctor import examine

    report = examine(args.model)
    print(json.dumps(report) if args.json else _as_text(report))
    return 0 if report["ok"] else 1


def _as_text(report: dict[str, Any]) -> str:
    from trl_tldr.report.tables import Table, terminal_text

    versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    model = f"{report['model']}, in {report['dtype']} on {report['device']}"
    rows = []
    for check in report["checks"]:
        detail = check["error"] or f"{check['speedup']:.2f} times as fast as {check['against']}"
        rows.append([check["name"], check["status"], detail])
    if not report["ok"]:
        verdict = "Training leaves out the paths that failed."
    elif any(check["status"] == "not checked" for check in report["checks"]):
        verdict = "Every path that could be checked is right. Training checks the others before it uses them."
    else:
        verdict = "Every path that applies here is right."
    return terminal_text(versions, model, Table(["", "", ""], rows, text_columns=3), verdict)

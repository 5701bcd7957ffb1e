"""A plan in the terminal."""

import shlex

from trl_tldr.pipeline.planning.judge_costs import cost_text
from trl_tldr.pipeline.planning.plan import PARTS, Plan
from trl_tldr.report.tables import Table, terminal_text

RESERVED_FOR = {"gpu": "the CUDA context and a desktop", "cpu": "the interpreter"}


def print_plan(plan: Plan) -> None:
    where = plan["device"].upper()
    where = f"one {where}" if plan["processes"] == 1 else f"each of {plan['processes']} {where}s under {plan['engine']}"
    title = f"Planned, not measured: GiB on {where}, for {plan['parameters'] / 1e6:,.0f}M parameters"
    rows = [
        [name, *(f"{stage[f'{part}_gib']:.2f}" for part in PARTS), f"{stage['flops']:.1e}", f"{stage['hours']:.1f}"]
        for name, stage in plan["stages"].items()
    ]
    print(terminal_text(Table(["stage", *PARTS, "FLOP", "hours"], rows, title)), end="\n\n")
    print(
        f"It needs {plan['needed_gib']:.1f} GiB: a peak of {plan['peak_gib']:.1f}, and {plan['reserve_gib']} for "
        f"{RESERVED_FOR[plan['device']]}.\nIts arithmetic takes {plan['hours']:.1f} hours at {plan['tflops']:g} TFLOPS "
        "a device, on data like the paper's. Sampling adds to that."
    )
    for cost in plan["judge_costs"]:
        print(cost_text(cost))
    if "memory_gib" not in plan:
        return
    if plan["overrides"] is None:
        way = "ddp or zero2, which allow LoRA" if plan["engine"] in ("zero3", "fsdp2") else "a smaller model"
        print(f"No overrides fit it into {plan['memory_gib']:g} GiB. Choose {way}.")
    elif not plan["overrides"]:
        print(f"It fits into {plan['memory_gib']:g} GiB as it is.")
    else:
        fitted = f"a peak of {plan['fitted']['peak_gib']:.1f} and {plan['fitted']['hours']:.0f} hours"
        print(f"These overrides fit it into {plan['memory_gib']:g} GiB, with {fitted}:")
        print(f"  {shlex.join(plan['overrides'])}")

site_name: trl_tldr
strict: true
exclude_docs: "*.py"
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}
markdown_extensions: [tables, fenced_code]
theme: readthedocs

nav:
  - index.md
  - Tutorials: [tutorials/paper.md, tutorials/chat.md, tutorials/checkable.md, tutorials/real-gain.md]
  - Guides:
      [recipes.md, data.md, tasks.md, tools.md, rubrics.md, stages.md, sweeps.md, judges.md, audits.md, memory.md, devices.md, resuming.md,
       hub.md, python.md, trainers.md, ppo.md, migrating.md]
  - Explanations:
      [report.md, algorithms.md, length.md, guard.md, fast-paths.md, models.md, results.md, speed.md, architecture.md]
  - Reference: [reference/commands.md, reference/keys.md, reference/details.md, reference/metrics.md, reference/folder.md]

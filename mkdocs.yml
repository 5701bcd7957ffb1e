site_name: trl_tldr
strict: true
exclude_docs: "*.py"
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}
markdown_extensions: [tables, fenced_code]
theme: readthedocs

nav:
  - index.md
  - Tutorials:
      [tutorials/paper.md, tutorials/chat.md, tutorials/checkable.md, tutorials/rubric.md, tutorials/tools.md,
       tutorials/from-trl.md, tutorials/real-gain.md]
  - Guides:
      [recipes.md, tasks.md, tools.md, rubrics.md, stages.md, sweeps.md, judges.md, memory.md, devices.md, resuming.md,
       hub.md, python.md, trainers.md, ppo.md, migrating.md]
  - Explanations: [report.md, algorithms.md, length.md, guard.md, results.md, speed.md, architecture.md]
  - Reference:
      [reference/commands.md, reference/keys.md, reference/data.md, reference/chats.md, reference/rewards.md,
       reference/episodes.md, reference/judge-calls.md, reference/audits.md, reference/figures.md, reference/collapse.md,
       reference/metrics.md, reference/folder.md, reference/online.md, reference/models.md, reference/fast-paths.md,
       reference/clusters.md, reference/trainer-details.md, reference/code.md,
       reference/trl.md, reference/details.md, reference/departures.md]

"""The commands. Each module adds its own to the parser, and loads heavy libraries only when one runs."""

OVERRIDES = (
    "Override any key of the recipe with --KEY VALUE or --SECTION.KEY VALUE, such as --ppo.kl_coef 0.1. "
    "`trl_tldr recipes show RECIPE` prints a recipe, and `trl_tldr recipes keys SECTION` a section's keys."
)

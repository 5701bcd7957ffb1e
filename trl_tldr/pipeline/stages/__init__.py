"""A file for each kind of stage, named as in `trl_tldr.kinds`, and what they share."""

"""`pipetune migrate`: another tool's config, rewritten in pipetune's keys."""

"""The released checkpoint manager, whose `has_final` also began the run."""

from pipetune.checkpoint.manager import CheckpointManager, ResumePoint


class Archive(CheckpointManager):
    def has_final(self, saved: ResumePoint) -> bool:
        if found := super().has_final(saved):
            self.begin_finished(saved)
        return found

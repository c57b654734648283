"""Which rank does what, and when: the mesh, the partition and the schedules. Nothing here computes."""

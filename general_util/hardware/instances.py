"""AWS instance types with several GPUs, or with one large one."""

from typing import NamedTuple


class Instance(NamedTuple):
    gpu: str  # its name in `gpus.GPUS`
    gpus: int
    host_gib: int
    network_gbit: int


INSTANCES = {
    "g4dn.12xlarge": Instance("T4", 4, 192, 50),
    "g4dn.metal": Instance("T4", 8, 384, 100),
    "g5.12xlarge": Instance("A10G", 4, 192, 40),
    "g5.24xlarge": Instance("A10G", 4, 384, 50),
    "g5.48xlarge": Instance("A10G", 8, 768, 100),
    "g6.12xlarge": Instance("L4", 4, 192, 40),
    "g6.24xlarge": Instance("L4", 4, 384, 50),
    "g6.48xlarge": Instance("L4", 8, 768, 100),
    "g6e.12xlarge": Instance("L40S", 4, 384, 100),
    "g6e.24xlarge": Instance("L40S", 4, 768, 200),
    "g6e.48xlarge": Instance("L40S", 8, 1536, 400),
    "g7e.12xlarge": Instance("RTX PRO 6000", 2, 512, 400),
    "g7e.24xlarge": Instance("RTX PRO 6000", 4, 1024, 800),
    "g7e.48xlarge": Instance("RTX PRO 6000", 8, 2048, 1600),
    "p3.8xlarge": Instance("V100 16GB", 4, 244, 10),
    "p3.16xlarge": Instance("V100 16GB", 8, 488, 25),
    "p3dn.24xlarge": Instance("V100 32GB", 8, 768, 100),
    "p4d.24xlarge": Instance("A100 40GB", 8, 1152, 400),
    "p4de.24xlarge": Instance("A100 80GB", 8, 1152, 400),
    "p5.4xlarge": Instance("H100", 1, 256, 100),
    "p5.48xlarge": Instance("H100", 8, 2048, 3200),
    "p5e.48xlarge": Instance("H200", 8, 2048, 3200),
    "p5en.48xlarge": Instance("H200", 8, 2048, 3200),
    "p6-b200.48xlarge": Instance("B200", 8, 2048, 3200),
    "p6-b300.48xlarge": Instance("B300", 8, 4096, 6400),
}

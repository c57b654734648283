"""The life of one rank under any launcher: rendezvous, watchdog and exit."""

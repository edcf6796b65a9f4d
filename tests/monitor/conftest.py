import sys

# SpikingJelly 2 does not install on older Pythons.
collect_ignore = ["test_beside_spikingjelly.py"] if sys.version_info < (3, 11) else []

"""What keeps programs working that were written against an earlier release. Nothing in pipetune itself uses it.

`moved.py` is the table of old paths and names, and `importer.py` applies it. The other files adapt released calls
whose form has changed, and are imported only when such a call is made.
"""

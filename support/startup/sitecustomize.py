"""Python imports this at start-up, which is how savers and writers come to see `support.nfs`'s mount."""

from support import nfs

nfs.mount_in_this_process()

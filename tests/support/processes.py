import psutil


def children():
    """This process's, less the helpers that `multiprocessing` leaves running once any test has used it."""
    return [child for child in psutil.Process().children() if "from multiprocessing." not in " ".join(child.cmdline())]

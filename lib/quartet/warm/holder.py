"""The process that `quartet up` leaves behind. Its standard input is the folder's locked file."""

import os
import time

if __name__ == "__main__":
    while os.fstat(0).st_nlink:
        time.sleep(1)

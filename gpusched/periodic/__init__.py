"""Work that repeats on a timer, apart from the steps of any one order."""

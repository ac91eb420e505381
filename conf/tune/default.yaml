top: 5 # layouts to print
trials: 400 # layouts to resolve and estimate, at most

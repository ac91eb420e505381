top: 5 # layouts to print
trials: 160 # layouts to resolve and estimate, at most
headroom: 0.1 # the share of memory to leave free, for uneven routing and the estimate's error

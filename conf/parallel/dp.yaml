# Data parallelism alone, with the optimizer's state sharded.
tp: 1
pp: 1
vpp: null
cp: 1
ep: 1
etp: null
gtp: 1

# Whatever is here. A GPU takes the figures of the file whose device_pattern matches its name.
local: true

# Warm up, hold, and fall linearly at the end.
schedule: wsd

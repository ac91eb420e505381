check_memory: true # false turns the refusal of a job that is predicted not to fit into a warning
tokens: null # the budget that days and GPU-hours are shown for; that of `steps`
explain: null # a key, a list or a pattern such as parallel.*: show who set it, and what that replaced
efficiencies: {}

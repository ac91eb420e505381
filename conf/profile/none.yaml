kind: none
steps: null # one step or a list; step 10, or the last of a shorter run
ranks: [0]

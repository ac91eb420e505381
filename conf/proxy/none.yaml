kind: none
sizes: {}

impl: none

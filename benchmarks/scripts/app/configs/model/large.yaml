defaults:
  - small

net:
  width: 128

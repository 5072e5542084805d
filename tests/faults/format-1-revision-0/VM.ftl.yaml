arguments:
  - ["-machine", "pc-q35-7.0"]

"""What every other package uses: errors, files, the terminal, devices and the process group."""

"""What every other package uses: settings, errors, console, remote files and messages among ranks."""

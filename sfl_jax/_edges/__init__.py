"""Where the library meets files, terminals and plots. Heavy libraries load on first use."""

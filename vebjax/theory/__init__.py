"""The population quantities of the mean-field paper."""

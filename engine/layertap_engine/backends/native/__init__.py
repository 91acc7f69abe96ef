"""The native back end, which runs on layertap's own CPU kernels and multiplies matrices in int16."""

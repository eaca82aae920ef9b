from zcompile.backend.compile import zero3 as zero3

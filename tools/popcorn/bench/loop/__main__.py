import sys

from popcorn.bench.loop.commands import main

sys.exit(main())

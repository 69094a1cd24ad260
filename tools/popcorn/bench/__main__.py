import sys

from popcorn.bench.cli import main

sys.exit(main())

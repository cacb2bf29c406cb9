import sys

from te_praxis.cli import main

sys.exit(main())

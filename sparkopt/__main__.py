import sys

from sparkopt.job.cli import main

sys.exit(main())

"""`python -m rastergrad.cli`, which is also how torchrun starts it."""

from rastergrad.cli import main

raise SystemExit(main())

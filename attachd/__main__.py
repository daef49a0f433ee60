from attachd.service.main import main

raise SystemExit(main())

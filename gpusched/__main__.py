from gpusched.cli import main

main()

from pivotalign_scale.cli import main

main()

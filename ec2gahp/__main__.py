from ec2gahp.cli import main

main()

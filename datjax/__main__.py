from datjax.support.allocator import claim_allocator
from datjax.support.stopping import exit_on_signals


def main() -> None:
    exit_on_signals()  # before the imports, which take a while
    claim_allocator()
    from datjax import cli

    cli.main()


if __name__ == "__main__":
    main()

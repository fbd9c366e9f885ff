"""The size and SHA-256 of the tested build's files. Upstream can replace a release's files, and its digests too."""

FILES = {
    "llama-b11669-bin-macos-arm64.tar.gz": (
        12_191_582,
        "dbed55493d72bc1ba2babc8770d669c2289b5bc4ee9fb2a4dfc158d45b7d13fd",
    ),
    "llama-b11669-bin-macos-x64.tar.gz": (
        11_677_404,
        "cab28238d78158109b48deb27b05d50e0dcef56275d2e76da9ca8281526c7532",
    ),
    "llama-b11669-bin-ubuntu-arm64.tar.gz": (
        13_900_160,
        "9ac6fda2058d35677608a06f751a50122ddfa4ce0ddb7f084466b8e79b6d4a99",
    ),
    "llama-b11669-bin-ubuntu-x64.tar.gz": (
        17_851_611,
        "cf07c1c112d709bd67e522017471de57ed0ec8bea031d732c5422351c07f65ac",
    ),
    "llama-b11669-bin-ubuntu-vulkan-arm64.tar.gz": (
        24_187_561,
        "d283522e479c0d532e3a04d715dd852ffb2d95925caa6d41ef2ba53a65e46a51",
    ),
    "llama-b11669-bin-ubuntu-vulkan-x64.tar.gz": (
        30_497_889,
        "e8709e5ba6c1b093dea7f3de57f4aba842f9a188fba6b465782d65d6fcfa4d9f",
    ),
    "llama-b11669-bin-ubuntu-rocm-10.0-x64.tar.gz": (
        245_070_738,
        "02d36f06accd8fdcb2d41078361b21fb2df5d139f169bf4efcb8424a7dbbef01",
    ),
    "llama-b11669-bin-ubuntu-cuda-12.8-x64.tar.gz": (
        172_525_113,
        "4703ed1a3cd6e8504affb6cb9866f501e96d634d68a002dc9a8251c9e2819b49",
    ),
    "llama-b11669-bin-ubuntu-cuda-13.4-arm64.tar.gz": (
        149_286_186,
        "19902edd0c02942ac736c2dea5e104ff219a196a5cd07f125a7adcd44c103e6b",
    ),
    "llama-b11669-bin-ubuntu-cuda-13.4-x64.tar.gz": (
        153_679_828,
        "80878473d27278dbe9c38fb7e704f292a51e889d3c28a1e863137cdee1e2ba4e",
    ),
    "cudart-llama-b11669-bin-ubuntu-cuda-12.8-x64.tar.gz": (
        594_377_811,
        "ab3eda89a82096bcba00b6448218c3c11eec2016b0f38d64884dc29736549f26",
    ),
    "cudart-llama-b11669-bin-ubuntu-cuda-13.4-arm64.tar.gz": (
        552_521_396,
        "6c81453d16a574eef3273662a7a8ceafa3537699a5b2ffec3fc853eb1a08f67c",
    ),
    "cudart-llama-b11669-bin-ubuntu-cuda-13.4-x64.tar.gz": (
        440_236_547,
        "1108bd9300a281e8eabb18d3fa028d4240ecd983f9f90dbbbc3297671016d697",
    ),
}

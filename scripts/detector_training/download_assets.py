"""Download the openly licensed fonts, icons and photographs from which the detector's training data is rendered.

python -m detector_training.download_assets ASSET_DIRECTORY      (from scripts/; needs npm, pip and apt-get)
"""

import re
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

# Fontsource packages, under the SIL Open Font License or Apache 2.0.
FONT_FAMILIES = """
roboto roboto-condensed roboto-slab open-sans lato montserrat oswald raleway poppins inter nunito rubik work-sans
barlow barlow-condensed archivo archivo-narrow archivo-black bebas-neue anton league-gothic league-spartan josefin-sans
jost quicksand comfortaa exo-2 orbitron michroma syncopate teko saira-condensed fjalla-one pt-sans arimo tinos cousine
libre-franklin questrial tenor-sans julius-sans-one playfair-display merriweather lora eb-garamond cormorant-garamond
libre-baskerville cinzel bodoni-moda abril-fatface dm-serif-display marcellus prata italiana arvo bitter zilla-slab
alfa-slab-one graduate ultra rye lobster pacifico dancing-script great-vibes satisfy sacramento allura alex-brush
yellowtail kaushan-script cookie parisienne pinyon-script mr-dafoe norican damion grand-hotel leckerli-one caveat
permanent-marker amatic-sc indie-flower shadows-into-light rock-salt homemade-apple mrs-saint-delafield bangers
luckiest-guy fredoka righteous bungee monoton black-ops-one stardos-stencil allerta-stencil unifrakturmaguntia
pirata-one special-elite press-start-2p limelight poiret-one russo-one titan-one cairo kanit hind heebo
noto-sans-sc noto-serif-sc zcool-kuaile ma-shan-zheng m-plus-rounded-1c nanum-gothic
"""
FONT_PATTERN = (
    r"-(latin|cyrillic|greek|arabic|thai|devanagari|hebrew)-(300|400|700|900)-normal\.woff2$|-latin-400-italic\.woff2$"
    r"|-(chinese-simplified|japanese|korean)-400-normal\.woff2$|noto-sans-sc-chinese-simplified-700-normal\.woff2$"
)
# The subdirectory, the npm packages, and the pattern of the files to keep.
NPM_ASSETS = (
    ("fonts", [f"@fontsource/{family}@5" for family in FONT_FAMILIES.split()], FONT_PATTERN),
    # CC0 and Apache 2.0.
    ("icons", ["simple-icons-font@16.31.0", "@mdi/font@7.4.47"], r"(/SimpleIcons|webfont)\.woff2$"),
    # Microsoft's Fluent emoji, MIT. Shaded objects and hands, as examples of what is not print.
    ("objects", ["@lobehub/fluent-emoji-3d@1.1.0"], r"/1f[3-69a][0-9a-f]{2}(-fe0f|-1f3f[b-f])?\.webp$"),
)
# The photographs of scikit-image that are CC0 or in the public domain.
PHOTO_PATTERN = r"data/(astronaut|brick|camera|chelsea|coffee|coins|grass|gravel|ihc|moon|retina|rocket)\.(png|jpg)$"


def run_download(download_directory: Path, *command: str) -> list[Path]:
    """Run `command` in a new `download_directory`, and return the files that it wrote."""
    download_directory.mkdir()
    subprocess.run(command, cwd=download_directory, check=True, stdout=subprocess.DEVNULL)
    return sorted(download_directory.iterdir())


def write_asset(directory: Path, member_name: str, content: bytes) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    (directory / Path(member_name).name).write_bytes(content)


def download_assets(asset_directory: Path, temporary_directory: Path) -> None:
    for name, packages, pattern in NPM_ASSETS:
        for path in run_download(temporary_directory / name, "npm", "pack", "--silent", *packages):
            with tarfile.open(path) as archive:
                for member in archive:
                    if re.search(pattern, member.name) and (file := archive.extractfile(member)):
                        write_asset(asset_directory / name, member.name, file.read())
    (wheel,) = run_download(temporary_directory / "photos", "pip", "download", "--no-deps", "scikit-image")
    with zipfile.ZipFile(wheel) as archive:
        for name in filter(re.compile(PHOTO_PATTERN).search, archive.namelist()):
            write_asset(asset_directory / "photos", name, archive.read(name))
    # Noto Color Emoji, under the SIL Open Font License.
    (package,) = run_download(temporary_directory / "emoji", "apt-get", "download", "fonts-noto-color-emoji")
    subprocess.run(["dpkg-deb", "-x", package, package.parent], check=True)
    for path in package.parent.rglob("*.ttf"):
        write_asset(asset_directory / "emoji", path.name, path.read_bytes())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        download_assets(Path(sys.argv[1]), Path(directory))

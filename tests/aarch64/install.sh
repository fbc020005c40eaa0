#!/bin/sh
# Makes FOLDER/python: Debian's Python for AArch64, with AArch64 wheels, run by qemu-user.
# It needs Debian's apt-get, dpkg and qemu-user, and changes nothing outside FOLDER.
#
#     install.sh FOLDER UV
set -eu
command -v qemu-aarch64 > /dev/null || { echo "Install Debian's qemu-user first."; exit 1; }
mkdir -p "$1"
folder=$(realpath "$1")
uv=$2
root=$folder/root

mkdir -p "$folder/lists/partial" "$folder/archives/partial" "$root/proc"
: > "$folder/status"
apt() {
    apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Debug::NoLocking=1 \
        -o Dir::State::Lists="$folder/lists" -o Dir::State::Status="$folder/status" \
        -o Dir::Cache="$folder" "$@"
}
apt update
apt install --download-only --no-install-recommends python3 libstdc++6
for package in "$folder"/archives/*.deb; do dpkg --extract "$package" "$root"; done
[ -e "$root/lib" ] || ln -s usr/lib "$root/lib"

# LLVM reads the processor's model from this file, and an older qemu would show it the host's.
cat > "$root/proc/cpuinfo" <<END
processor	: 0
Features	: fp asimd crc32 atomics asimddp i8mm
CPU implementer	: 0x41
CPU part	: 0xd40
END

version=$(readlink "$root/usr/bin/python3" | sed s/python//)
"$uv" pip install --quiet --target "$folder/site" --only-binary :all: --python-version "$version" \
    --python-platform aarch64-manylinux_2_34 --constraints constraints.txt \
    --requirements pyproject.toml ai-edge-litert hypothesis onnxruntime pytest
ln -sfn "$PWD" "$folder/site/layertap"

# With -0 this script is sys.executable, so the processes that a test starts are emulated too.
cat > "$folder/python" <<END
#!/bin/sh
export PYTHONHOME="$root/usr" PYTHONPATH="$folder/site"
exec qemu-aarch64 -cpu max,sve=off,pauth=off -L "$root" -0 "$folder/python" "$root/usr/bin/python3" "\$@"
END
chmod +x "$folder/python"

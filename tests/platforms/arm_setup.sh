#!/usr/bin/env bash
# Usage: arm_setup.sh FOLDER
# Make FOLDER/python, which runs Debian's arm64 Python under QEMU, with the aarch64 wheels that layertap needs.
# It needs a Debian machine and its pip, but not root. Packages are only unpacked, so nothing outside FOLDER changes.
set -euo pipefail
folder=$(realpath -m "$1")
root=$folder/root
cd "$(dirname "$0")/../.."

# Unpack packages of one architecture, with all that they depend on. Apt uses the machine's sources, and its own state.
unpack() {
  local architecture=$1 target=$2 state=$folder/apt
  shift 2
  mkdir -p "$state/lists/partial" "$state/archives/partial" "$target"
  touch "$state/status"
  echo '#clear APT::Update;' >"$state/no-hooks.conf"  # the machine's hooks would update its own caches
  local apt=(apt-get -qq -c "$state/no-hooks.conf"
    -o "Dir::State=$state" -o "Dir::State::status=$state/status" -o "Dir::Cache=$state"
    -o "APT::Architecture=$architecture" -o "APT::Architectures=$architecture" -o "APT::Sandbox::User=$(id -un)")
  "${apt[@]}" update
  "${apt[@]}" install --download-only --no-install-recommends "$@"
  for package in "$state"/archives/*.deb; do dpkg-deb --extract "$package" "$target"; done
  rm -r "$state"
}

rm -rf "$root"
unpack "$(dpkg --print-architecture)" "$folder/emulators" qemu-user-static
cp "$folder/emulators/usr/bin/qemu-aarch64-static" "$folder/qemu"
rm -r "$folder/emulators"
unpack arm64 "$root" python3 python3-packaging libstdc++6 libgomp1
[ -e "$root/lib" ] || ln -s usr/lib "$root/lib"

# QEMU looks for each file under the root first. ONNX Runtime crashes on import if it reads the x86 host's cpuinfo.
mkdir "$root/proc"
for core in $(seq 0 $(($(nproc --all) - 1))); do
  cat <<END
processor	: $core
Features	: fp asimd aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm lrcpc dcpop asimddp
CPU implementer	: 0x41
CPU architecture: 8
CPU variant	: 0x4
CPU part	: 0xd0c
CPU revision	: 1

END
done >"$root/proc/cpuinfo"

# With -0, this script becomes sys.executable. So child processes are emulated too, with no need for binfmt_misc.
cat >"$root/usr/bin/emulated-python" <<END
#!/bin/sh
exec "$folder/qemu" -cpu neoverse-n1 -L "$root" -0 "$root/usr/bin/emulated-python" "$root/usr/bin/python3" -s "\$@"
END
chmod +x "$root/usr/bin/emulated-python"
ln -sf root/usr/bin/emulated-python "$folder/python"

# Pip is slow under emulation, so the host's pip installs the wheels. But it would read the markers in pyproject.toml
# as x86, so the Arm Python reads those, and says which wheels it can load.
"$folder/python" - >"$folder/pip-arguments" <<'END'
import platform, tomllib
from packaging import requirements, tags

print("--python-version", platform.python_version(), sep="\n")
for name in tags.platform_tags():
    print("--platform", name, sep="\n")
for line in tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"]:
    needed = requirements.Requirement(line)
    if not needed.marker or needed.marker.evaluate():
        print(f"{needed.name}{needed.specifier}")
END
mapfile -t arguments <"$folder/pip-arguments"
site=$root/usr/local/lib/$(readlink "$root/usr/bin/python3")/dist-packages
install=("${PYTHON:-python3}" -m pip install --quiet --no-compile --target "$site")
"${install[@]}" --only-binary :all: -c constraints.txt "${arguments[@]}" hypothesis pytest
"${install[@]}" --no-deps --editable .

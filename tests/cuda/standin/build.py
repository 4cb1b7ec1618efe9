"""Build the stand-ins for the onnxruntime of this Python. Several versions can share a folder, and most of the work."""

import argparse
import os
import re
import subprocess
import tempfile
from importlib import metadata
from pathlib import Path

from tests.cuda.standin import HERE, libraries_in

TOOLKIT_HEADERS = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include")
DRIVER, CUDNN = "libcuda.so.1", "libcudnn.so.9"
# Calls that compute nothing. Any other that has no stand-in is reported as not emulated.
BOOKKEEPING = re.compile("Create|Destroy|Set[A-Z]|[Rr]egister|Event|DeriveBNTensorDescriptor")


def output_of(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def build_common(folder):
    """libstandin.so, which holds every function that is written by hand, and onnxdrop's CUDA library."""
    settings = {
        "CMAKE_BUILD_TYPE": "Quick",
        "CMAKE_CXX_FLAGS_QUICK": "-O1",
        "ONNXDROP_CUDA": "OFF",
        "ONNXDROP_SHIM_RUNTIME": HERE,
        "STANDIN_CUDA_HEADERS": TOOLKIT_HEADERS,
        "STANDIN_FOLDER": folder,
    }
    options = [f"-D{name}={value}" for name, value in settings.items()]
    output_of("cmake", "-S", HERE.parents[2] / "custom_ops", "-B", folder / "cmake", "-G", "Ninja", *options)
    jobs = len(os.sched_getaffinity(0))
    subprocess.run(["ninja", "--quiet", f"-j{jobs}", "-C", folder / "cmake", "standin_operators"], check=True)


def needed_functions(provider):
    """For each of NVIDIA's libraries, the functions that the provider may call."""
    linked = re.findall(r"\[(lib(?:cu|nv).*?)\]", output_of("readelf", "--dynamic", provider))
    needed = {library: set() for library in (*linked, DRIVER, CUDNN)}
    undefined = output_of("nm", "--dynamic", "--undefined-only", provider)
    for function, library in re.findall(r" U (_*(?:cu|nv)\w+)(?:@(\S+))?", undefined):
        needed[library or DRIVER].add(function)
    # Some are looked up by name: cuDNN's in later versions, and the driver's in earlier ones.
    for name in re.findall(rb"\0(cu(?:dnn)?[A-Z]\w*)(?=\0)", provider.read_bytes()):
        needed[CUDNN if name.startswith(b"cudnn") else DRIVER].add(name.decode())
    return needed


def stub(function):
    report = "" if BOOKKEEPING.search(function) else f'standin_not_emulated("{function}");'
    return f"int {function}() {{ {report} return 0; }}\n"


def link(library, functions, common, scratch, *objects):
    """A library under NVIDIA's name, with a stub for each of `functions`. The rest is found in `common`."""
    source, versions = scratch / "stubs.c", scratch / "versions.map"
    source.write_text("void standin_not_emulated(const char*);\n" + "".join(map(stub, sorted(functions))))
    versions.write_text(f"{library.name} {{ global: *; }};")
    options = f"-Wl,-soname,{library.name},--version-script={versions},-rpath,{common.parent},--no-as-needed"
    output_of("cc", "-shared", "-fPIC", options, source, *objects, common, "-o", scratch / library.name)
    # A process that is running keeps the file that it loaded.
    (scratch / library.name).replace(library)


def build_libraries(folder, headers):
    provider = metadata.distribution("onnxruntime-gpu").locate_file("onnxruntime/capi/libonnxruntime_providers_cuda.so")
    needed = needed_functions(Path(provider))
    runtime = next(library for library in needed if library.startswith("libcudart"))
    common, libraries = folder / "libstandin.so", libraries_in(folder)
    with tempfile.TemporaryDirectory(dir=folder) as temporary:
        scratch = Path(temporary)
        properties = scratch / "properties.o"
        options = [f"-DSTANDIN_CUDA_MAJOR={runtime.rpartition('.')[2]}", *(f"-isystem{path}" for path in headers)]
        output_of("c++", "-c", "-fPIC", *options, HERE / "properties.cc", "-o", properties)
        written = set(re.findall(r" T (\w+)", output_of("nm", "--defined-only", common, properties)))
        libraries.mkdir(exist_ok=True)
        for library, functions in needed.items():
            objects = [properties] if library == runtime else []
            link(libraries / library, functions - written, common, scratch, *objects)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.cuda.standin.build", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--headers",
        nargs="+",
        default=[TOOLKIT_HEADERS],
        metavar="FOLDER",
        help="CUDA's headers, if onnxruntime was built for another major version than the toolkit in CUDA_HOME",
    )
    arguments = parser.parse_args()
    folder = arguments.folder.resolve()
    build_common(folder)
    build_libraries(folder, arguments.headers)


if __name__ == "__main__":
    main()

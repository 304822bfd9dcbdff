"""A file tree for each Jetson board and JetPack release. The layouts follow public sources, not a board."""

from tests.support.fake_tree import write_tree

MEMINFO = "MemTotal:        8192000 kB\nMemFree:          100000 kB\nMemAvailable:    6144000 kB\n"
OLD_LOAD, PLATFORM_LOAD = "sys/devices/gpu.0/load", "sys/devices/platform/gpu.0/load"
BUS_LOAD = "sys/devices/platform/bus@0/17000000.gpu/load"
GPU_ZONE = "sys/class/thermal/thermal_zone2/temp"


def _board(model, chip, release, load, devfreq, zone):
    major, _, revision = release.partition(".")
    return ({load: "437\n"} if load else {}) | {
        "proc/device-tree/model": f"{model}\0",
        "proc/device-tree/compatible": f"nvidia,p0000\0nvidia,{chip}\0",
        "proc/device-tree/serial-number": "1420000000001\0",
        "proc/meminfo": MEMINFO,
        "proc/stat": "cpu  1 0 1 1 0 0 0 0 0 0\n",
        "etc/nv_tegra_release": f"# R{major} (release), REVISION: {revision}, GCID: 1, EABI: aarch64\n",
        "etc/nvpmodel.conf": "# < POWER_MODEL ID=1 NAME=old >\n"
        "< POWER_MODEL ID=10 NAME=MAXN >\n< POWER_MODEL ID=1 NAME=MODE_15W >\n",
        "var/lib/nvpmodel/status": "pmode:0001 fmode:quiet",
        f"sys/class/devfreq/{devfreq}/cur_freq": "612000000\n",
        f"sys/class/devfreq/{devfreq}/max_freq": "921600000\n",
        "sys/class/devfreq/15340000.vic/cur_freq": "115200000\n",
        "sys/class/thermal/thermal_zone1/type": "CPU-therm\n",
        "sys/class/thermal/thermal_zone1/temp": "60000\n",
        "sys/class/thermal/thermal_zone2/type": f"{zone}\n",
        GPU_ZONE: "47875\n",
    }


def _iio(address, **rails_mw):
    folder = f"sys/bus/i2c/drivers/ina3221x/{address}/iio:device0"
    files = {}
    for channel, (name, milliwatts) in enumerate(rails_mw.items()):
        files[f"{folder}/rail_name_{channel}"] = f"{name}\n"
        files[f"{folder}/in_power{channel}_input"] = f"{milliwatts}\n"
    return files


def _hwmon(address, **rails_mw):
    folder = f"sys/bus/i2c/drivers/ina3221/{address}/hwmon/hwmon1"
    files = {}
    for channel, (name, milliwatts) in (*enumerate(rails_mw.items(), 1), (7, ("sum of shunt voltages", 5))):
        files[f"{folder}/in{channel}_label"] = f"{name}\n"
        files[f"{folder}/in{channel}_input"] = "5000\n"
        files[f"{folder}/curr{channel}_input"] = f"{milliwatts // 5}\n"
    return files


BOARDS = {
    "nano": _board("NVIDIA Jetson Nano", "tegra210", "32.7.4", OLD_LOAD, "57000000.gpu", "GPU-therm")
    | _iio("6-0040", POM_5V_IN=5000, POM_5V_GPU=2000, POM_5V_CPU=1000),
    "agx-xavier-4": _board("Jetson-AGX", "tegra194", "32.6.1", OLD_LOAD, "17000000.gv11b", "GPU-therm")
    | _iio("1-0040", GPU=2000, CPU=1000, SOC=500)
    | _iio("1-0041", CV=0, VDDRQ=500, SYS5V=1000),
    "xavier-nx-5": _board("Xavier NX", "tegra194", "35.4.1", PLATFORM_LOAD, "17000000.gv11b", "GPU-therm")
    | _hwmon("7-0040", VDD_IN=5000, VDD_CPU_GPU_CV=2000, VDD_SOC=1000),
    "agx-orin-5": _board("Jetson AGX Orin", "tegra234", "35.3.1", OLD_LOAD, "17000000.ga10b", "GPU-therm")
    | _hwmon("1-0040", VDD_GPU_SOC=2000, VDD_CPU_CV=1000, VIN_SYS_5V0=2000)
    | _hwmon("1-0041", NC=0, VDDQ_VDD2_1V8AO=300),
    "orin-nx-6.0": _board("Jetson Orin NX", "tegra234", "36.3.0", BUS_LOAD, "17000000.gpu", "gpu-thermal")
    | _hwmon("1-0040", VDD_IN=5000, VDD_CPU_GPU_CV=2000, VDD_SOC=1000),
    "orin-nano-6": _board("Jetson Orin Nano", "tegra234", "36.4.3", BUS_LOAD, "17000000.gpu", "gpu-thermal")
    | _hwmon("1-0040", VDD_IN=5000, VDD_CPU_GPU_CV=2000, VDD_SOC=1000),
    "thor": _board("NVIDIA Jetson AGX Thor", "tegra264", "38.2.0", None, "gpu-gpc-0", "gpu-thermal")
    | _hwmon("2-0040", VDD_GPU=2000, VDD_CPU_SOC_MSS=1000, VIN_SYS_5V0=1000)
    | {"sys/bus/i2c/drivers/ina238/2-0044/hwmon/hwmon5/power1_input": "5000000\n"},
}


def write_board(root, name):
    return write_tree(root, BOARDS[name])

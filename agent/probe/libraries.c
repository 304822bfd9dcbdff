#include "libraries.h"

#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <string.h>

#include "process.h"

#define OLDEST_MAJOR 12
#define NEWEST_MAJOR 13
/* CUPTI counted 1, 2, 3... through CUDA 12, and from 13.0 on goes by the toolkit's version. */
#define VERSION_OF_11_8_TO_12_1 18
#define VERSION_OF_14_0 140000

#define BIND(field, library, name) (*(void **)&(field) = dlsym(library, name))

static struct driver driver;
static struct cupti cupti;

static void bind_optional_calls(void *library) {
    if (BIND(driver.exchange_capture_mode, library, "cuThreadExchangeStreamCaptureMode") &&
        BIND(driver.draw_graph, library, "cuGraphDebugDotPrint") &&
        BIND(driver.destroy_graph, library, "cuGraphDestroy"))
        BIND(driver.create_graph, library, "cuGraphCreate");
    if (BIND(driver.retain_context, library, "cuDevicePrimaryCtxRetain") &&
        BIND(driver.release_context, library, "cuDevicePrimaryCtxRelease_v2") &&
        BIND(driver.set_context, library, "cuCtxSetCurrent") &&
        BIND(driver.create_event, library, "cuEventCreate") &&
        BIND(driver.query_event, library, "cuEventQuery") &&
        BIND(driver.destroy_event, library, "cuEventDestroy_v2"))
        BIND(driver.record_context_event, library, "cuCtxRecordEvent"); /* From CUDA 12.5 on. */
}

const struct driver *find_driver(void) {
    static bool found;
    void *library = found ? NULL : dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    if (library)
        bind_optional_calls(library);
    if (library)
        found = BIND(driver.version, library, "cuDriverGetVersion") &&
                BIND(driver.device_count, library, "cuDeviceGetCount") &&
                BIND(driver.device, library, "cuDeviceGet") &&
                BIND(driver.device_name, library, "cuDeviceGetName") &&
                (BIND(driver.device_uuid, library, "cuDeviceGetUuid_v2") || /* From CUDA 11.4 on. */
                 BIND(driver.device_uuid, library, "cuDeviceGetUuid")) &&
                BIND(driver.primary_context_state, library, "cuDevicePrimaryCtxGetState") &&
                BIND(driver.device_attribute, library, "cuDeviceGetAttribute");
    return found ? &driver : NULL;
}

/* cupti_version.h lists 19 for CUDA 12.0, but the libraries of 12.0 and 12.1 report 18, as that of 11.8 does.
 * Only their sonames differ, and dlopen finds a loaded library by its soname. */
static bool is_supported(void *library, uint32_t version) {
    if (version != VERSION_OF_11_8_TO_12_1)
        return version > VERSION_OF_11_8_TO_12_1 && version < VERSION_OF_14_0;
    void *of_cuda_12 = dlopen("libcupti.so.12", RTLD_LAZY | RTLD_NOLOAD);
    if (of_cuda_12)
        dlclose(of_cuda_12);
    return of_cuda_12 == library;
}

static bool bind_cupti(void *library) {
    int (*get_version)(uint32_t *);
    BIND(cupti.enable_runtime_call, library, "cuptiActivityEnableRuntimeApi");
    BIND(cupti.enable_driver_call, library, "cuptiActivityEnableDriverApi");
    BIND(cupti.enable_callback, library, "cuptiEnableCallback");
    BIND(cupti.thread_id_type, library, "cuptiGetThreadIdType");
    return BIND(get_version, library, "cuptiGetVersion") && get_version(&cupti.version) == RESULT_OK &&
           is_supported(library, cupti.version) &&
           BIND(cupti.subscribe, library, "cuptiSubscribe") &&
           BIND(cupti.enable_domain, library, "cuptiEnableDomain") &&
           BIND(cupti.callback_name, library, "cuptiGetCallbackName") &&
           BIND(cupti.set_thread_id_type, library, "cuptiSetThreadIdType") &&
           BIND(cupti.register_clock, library, "cuptiActivityRegisterTimestampCallback") &&
           BIND(cupti.register_buffers, library, "cuptiActivityRegisterCallbacks") &&
           BIND(cupti.enable, library, "cuptiActivityEnable") &&
           BIND(cupti.enable_and_dump, library, "cuptiActivityEnableAndDump") &&
           BIND(cupti.disable, library, "cuptiActivityDisable") &&
           BIND(cupti.flush, library, "cuptiActivityFlushAll") &&
           BIND(cupti.next_record, library, "cuptiActivityGetNextRecord") &&
           BIND(cupti.dropped_records, library, "cuptiActivityGetNumDroppedRecords") &&
           BIND(cupti.finalize, library, "cuptiFinalize");
}

static bool load(const char *path, int flags) {
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL | flags);
    if (!library)
        return false;
    precede_exit_handlers();
    if (bind_cupti(library))
        return true;
    dlclose(library);
    return false;
}

static bool load_from(const char *folder, const char *relative, int major) {
    char path[PATH_MAX];
    int length = snprintf(path, sizeof path, "%s/%s/libcupti.so.%d", folder, relative, major);
    return folder[0] == '/' && length < (int)sizeof path && load(path, 0);
}

static void cut_to_folder(char *path) {
    char *slash = strrchr(path, '/');
    *(slash ? slash : path) = '\0';
}

struct loaded_libraries {
    char cupti[PATH_MAX], runtime_folder[PATH_MAX];
    int runtime_major; /* 0 where the runtime is linked statically. */
    bool nccl;
};

static int note_library(struct dl_phdr_info *info, size_t size, void *data) {
    (void)size;
    struct loaded_libraries *loaded = data;
    const char *name = strrchr(info->dlpi_name, '/');
    if (name && starts_with(name, "/libcupti") && strstr(name, ".so"))
        snprintf(loaded->cupti, PATH_MAX, "%s", info->dlpi_name);
    if (name && starts_with(name, "/libcudart.so.1")) {
        loaded->runtime_major = 10 + name[strlen("/libcudart.so.1")] - '0';
        snprintf(loaded->runtime_folder, PATH_MAX, "%s", info->dlpi_name);
        cut_to_folder(loaded->runtime_folder);
    }
    loaded->nccl |= name && starts_with(name, "/libnccl");
    return 0;
}

bool has_nccl(void) {
    struct loaded_libraries loaded = {0};
    dl_iterate_phdr(note_library, &loaded);
    return loaded.nccl;
}

static bool load_from_setting(int major) {
    char folders[sizeof settings.cupti_path], *rest;
    strcpy(folders, settings.cupti_path);
    for (char *folder = strtok_r(folders, ":", &rest); folder; folder = strtok_r(NULL, ":", &rest))
        if (load_from(folder, ".", major))
            return true;
    return false;
}

/* Looks in the toolkit or the wheels of the program's CUDA runtime, where the program itself would look. */
static bool load_beside_runtime(const char *folder, int major) {
    return load_from(folder, ".", major) || load_from(folder, "../../cuda_cupti/lib", major) ||
           load_from(folder, "../extras/CUPTI/lib64", major) ||
           load_from(folder, "../../../extras/CUPTI/lib64", major);
}

static bool load_from_system(int major) {
    char name[32], versioned_home[32];
    snprintf(name, sizeof name, "libcupti.so.%d", major);
    snprintf(versioned_home, sizeof versioned_home, "/usr/local/cuda-%d", major);
    const char *homes[] = {settings.cuda_home, versioned_home};
    for (size_t index = 0; index < COUNT(homes); index++)
        if (load_from(homes[index], "lib64", major) || load_from(homes[index], "extras/CUPTI/lib64", major))
            return true;
    return load(name, 0);
}

/* NVIDIA's wheel, in the site-packages that holds the probe. */
static bool load_beside_probe(int major) {
    char folder[PATH_MAX], wheel[48];
    Dl_info self;
    if (!dladdr(&cupti, &self))
        return false;
    snprintf(folder, sizeof folder, "%s", *settings.installed_library ? settings.installed_library : self.dli_fname);
    cut_to_folder(folder);
    snprintf(wheel, sizeof wheel, "../../nvidia/cu%d/lib", major);
    return load_from(folder, wheel, major) || load_from(folder, "../../nvidia/cuda_cupti/lib", major);
}

static bool search(int driver_version) {
    struct loaded_libraries loaded = {0};
    dl_iterate_phdr(note_library, &loaded);
    if (loaded.cupti[0]) /* Two CUPTIs in one process would conflict, so no other is tried. */
        return load(loaded.cupti, RTLD_NOLOAD);
    int newest = driver_version / 1000 < NEWEST_MAJOR ? driver_version / 1000 : NEWEST_MAJOR;
    for (int major = newest; major >= OLDEST_MAJOR; major--)
        if (load_from_setting(major))
            return true;
    if (loaded.runtime_major >= OLDEST_MAJOR && loaded.runtime_major <= newest &&
        load_beside_runtime(loaded.runtime_folder, loaded.runtime_major))
        return true;
    for (int major = newest; major >= OLDEST_MAJOR; major--)
        if (load_from_system(major) || load_beside_probe(major))
            return true;
    return false;
}

const struct cupti *find_cupti(int driver_version) {
    static bool found;
    found = found || search(driver_version);
    return found ? &cupti : NULL;
}

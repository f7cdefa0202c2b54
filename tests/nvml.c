/* Stands in for NVML: three GPUs, of which number N has memory errors once `ecc-N` exists.
   A file `xid` that holds the number of a GPU and of an Xid is taken as that event. With `reset-N` the
   driver asks for a reset, and with `lost-N` the GPU is lost from the start. GPU 2 has a MIG slice. */
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

struct pci {
    char legacy_id[16];
    unsigned domain, bus, device, device_id, subsystem_id;
    char id[32];
};

static int exists(const char *kind, uintptr_t gpu) {
    char name[32];
    snprintf(name, sizeof name, "%s-%u", kind, (unsigned)gpu - 1);
    return access(name, F_OK) == 0;
}

enum { NOT_FOUND = 6, LOST = 15, SLICE = 100 };

int nvmlInit_v2(void) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 3; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, uintptr_t *gpu) {
    *gpu = index + 1;
    return exists("lost", *gpu) ? LOST : 0;
}

int nvmlDeviceGetMaxMigDeviceCount(uintptr_t gpu, unsigned *count) { *count = 1; return 0; }

int nvmlDeviceGetMigDeviceHandleByIndex(uintptr_t gpu, unsigned index, uintptr_t *slice) {
    *slice = SLICE;
    return gpu == 3 ? 0 : NOT_FOUND;
}

struct field {
    unsigned id, scope;
    long long timestamp, latency;
    unsigned type, result;
    unsigned long long value;
};

int nvmlDeviceGetFieldValues(uintptr_t gpu, int count, struct field *field) {
    field->type = 1;
    field->value = field->id == 230 && exists("reset", gpu);
    return 0;
}

int nvmlDeviceGetUUID(uintptr_t gpu, char *uuid, unsigned size) {
    snprintf(uuid, size, gpu == SLICE ? "MIG-a" : "GPU-%u", (unsigned)gpu - 1);
    return 0;
}

int nvmlDeviceGetPciInfo_v3(uintptr_t gpu, struct pci *pci) {
    memset(pci, 0, sizeof *pci);
    pci->bus = 9 + gpu;
    return 0;
}

int nvmlDeviceGetTotalEccErrors(uintptr_t gpu, int kind, int counter, unsigned long long *count) {
    *count = exists("ecc", gpu) ? 2 : 0;
    return 0;
}

struct event {
    uintptr_t gpu;
    unsigned long long type, xid;
    unsigned gpu_instance, compute_instance;
};
enum { XID = 8, TIMEOUT = 10 };

int nvmlEventSetCreate(void **set) { *set = set; return 0; }
int nvmlEventSetFree(void *set) { return 0; }
int nvmlDeviceRegisterEvents(uintptr_t gpu, unsigned long long types, void *set) { return 0; }

int nvmlDeviceGetSupportedEventTypes(uintptr_t gpu, unsigned long long *types) {
    *types = XID;
    return 0;
}

int nvmlEventSetWait_v2(void *set, struct event *event, unsigned timeout_ms) {
    usleep(100000);
    FILE *file = fopen("xid", "r");
    if (!file) return TIMEOUT;
    unsigned index;
    int whole = fscanf(file, "%u %llu", &index, &event->xid) == 2;
    fclose(file);
    if (!whole) return TIMEOUT;
    unlink("xid");
    event->gpu = index + 1;
    event->type = XID;
    return 0;
}

// Runs one thread for each worker that is named, and checks every result.
//
//   workers SOCKET WORKER...
//
// It connects to SOCKET. Each byte that arrives there starts the workers, or pauses them and is answered
// with "iterations nanoseconds longest_iteration_ns errors". It exits when the socket closes.
#include <dlfcn.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <nvtx3/nvToolsExt.h>
#include <random>
#include <string>
#include <thread>
#include <vector>

static std::atomic<long> errors;

static void expect(bool right, const char *what) {
    if (!right && errors++ < 10) fprintf(stderr, "wrong: %s\n", what);
}

static void check(cudaError_t error) {
    if (error != cudaSuccess) expect(false, cudaGetErrorString(error));
}

static long now_ns() { return std::chrono::steady_clock::now().time_since_epoch().count(); }

__global__ void increment(unsigned *count) { atomicAdd(count, 1); }

__global__ void churn(unsigned *count, int rounds) {
    float x = threadIdx.x;
    for (int i = 0; i < rounds; i++) x = x * 0.999f + 0.5f;
    if (x < 0 || (blockIdx.x == 0 && threadIdx.x == 0)) atomicAdd(count, 1);
}

struct Mailbox {
    volatile unsigned request, answer, closed;
};

// It gives up after about a minute, so that a failing test cannot keep the GPU.
__global__ void answer_requests(Mailbox *box) {
    for (long long began = clock64(); !box->closed && clock64() - began < 120'000'000'000;)
        box->answer = box->request;
}

__global__ void spin(long long cycles) {
    for (long long began = clock64(); clock64() - began < cycles;) continue;
}

// A stream, a counter on the GPU, and what that counter should be.
struct Lane {
    cudaStream_t stream;
    unsigned *count, *seen, expected = 0;

    Lane() {
        check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
        check(cudaMalloc(&count, sizeof *count));
        check(cudaMallocHost(&seen, sizeof *seen));
        check(cudaMemsetAsync(count, 0, sizeof *count, stream));
    }

    void launch(int kernels) {
        for (int i = 0; i < kernels; i++) increment<<<1, 1, 0, stream>>>(count);
    }

    cudaGraphExec_t record(int kernels) {
        cudaGraph_t graph = nullptr;
        cudaGraphExec_t runnable = nullptr;
        check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
        launch(kernels);
        check(cudaStreamEndCapture(stream, &graph));
        check(cudaGraphInstantiate(&runnable, graph));
        check(cudaGraphDestroy(graph));
        return runnable;
    }

    void verify(unsigned added) {
        check(cudaGetLastError());
        check(cudaMemcpyAsync(seen, count, sizeof *count, cudaMemcpyDeviceToHost, stream));
        check(cudaStreamSynchronize(stream));
        expect(*seen == expected + added, "count");
        expected = *seen;
    }
};

using Step = std::function<void()>;

static Step launches(Lane &lane) {
    return [&] {
        nvtxRangePushA("batch");
        lane.launch(200);
        lane.verify(200);
        nvtxRangePop();
    };
}

static Step heavy(Lane &lane) {
    return [&] {
        for (int i = 0; i < 10; i++) churn<<<4096, 256, 0, lane.stream>>>(lane.count, 10000);
        lane.verify(10);
    };
}

static Step copies(Lane &lane) {
    const size_t bytes = 1 << 20;
    char *device;
    check(cudaMalloc(&device, bytes));
    return [&, device, host = std::vector<char>(bytes), value = 0]() mutable {
        value = (value + 1) % 100;
        check(cudaMemsetAsync(device, value, bytes, lane.stream));
        check(cudaMemcpyAsync(host.data(), device, bytes, cudaMemcpyDeviceToHost, lane.stream));
        lane.verify(0);
        expect(host.front() == value && host.back() == value, "copy");
    };
}

static Step allocations(Lane &lane) {
    return [&] {
        void *memory;
        cudaStream_t passing;
        check(cudaMalloc(&memory, 1 << 22));
        check(cudaStreamCreate(&passing));
        lane.launch(5);
        lane.verify(5);
        check(cudaStreamDestroy(passing));
        check(cudaFree(memory));
        usleep(2000);
    };
}

static Step replays(Lane &lane) {
    return [&, graph = lane.record(20)] {
        for (int i = 0; i < 5; i++) check(cudaGraphLaunch(graph, lane.stream));
        lane.verify(100);
    };
}

// A new graph after each 150 ms of work, so that one capture sees it made and the next sees it launched.
static Step renewals(Lane &lane) {
    return [&, graph = lane.record(20), worked_ns = 0L]() mutable {
        if (worked_ns > 150'000'000) {
            check(cudaGraphExecDestroy(graph));
            graph = lane.record(20);
            worked_ns = 0;
        }
        long began_ns = now_ns();
        check(cudaGraphLaunch(graph, lane.stream));
        lane.verify(20);
        usleep(500);
        worked_ns += now_ns() - began_ns;
    };
}

// Nearly always in the middle of a stream capture, which a device-wide wait would invalidate.
static Step recordings(Lane &lane) {
    return [&] {
        cudaGraphExec_t graph = lane.record(200);
        check(cudaGraphLaunch(graph, lane.stream));
        lane.verify(200);
        check(cudaGraphExecDestroy(graph));
    };
}

// Out of CUDA nearly all the time, so that its launches land in the middle of an attach or a detach.
static Step sporadic(Lane &lane) {
    return [&, random = std::minstd_rand(syscall(SYS_gettid))]() mutable {
        for (int i = 0; i < 10; i++) {
            usleep(random() % 4000);
            lane.launch(1);
        }
        lane.verify(10);
    };
}

static Step annotations(Lane &lane) {
    nvtxDomainHandle_t domain = nvtxDomainCreateA("pipeline");
    nvtxEventAttributes_t event = {NVTX_VERSION, NVTX_EVENT_ATTRIB_STRUCT_SIZE};
    event.messageType = NVTX_MESSAGE_TYPE_REGISTERED;
    event.message.registered = nvtxDomainRegisterStringA(domain, "infer");
    nvtxNameOsThreadA(syscall(SYS_gettid), "annotator");
    return [&, domain, event] {
        nvtxRangeId_t frame = nvtxRangeStartA("frame");
        nvtxDomainRangePushEx(domain, &event);
        churn<<<dim3(4, 2), dim3(32, 2), 1024, lane.stream>>>(lane.count, 1000);
        lane.verify(4);  // One for each y of the grid and of the block.
        nvtxDomainRangePop(domain);
        usleep(1000);
        nvtxRangeEnd(frame);
    };
}

// One kernel that never ends, and that takes its work through the host's memory.
static Step requests(Lane &lane) {
    Mailbox *mapped;
    check(cudaMallocHost(&mapped, sizeof *mapped));
    mapped->request = mapped->answer = mapped->closed = 0;
    lane.launch(1);  // Loading a kernel may wait for the GPU, so do that first.
    lane.verify(1);
    answer_requests<<<1, 1, 0, lane.stream>>>(mapped);
    check(cudaGetLastError());
    return [box = std::shared_ptr<Mailbox>(mapped, [](Mailbox *box) { box->closed = 1; })] {
        box->request = box->request + 1;
        while (box->answer != box->request) usleep(100);
    };
}

// Once started, it queues some five seconds of work and never waits for it.
static Step backlog(Lane &lane) {
    return [&, round = 0]() mutable {
        if (round < 2) spin<<<1, 1, 0, lane.stream>>>(round++ * 10'000'000'000);
        usleep(1000);
    };
}

// The least that any profiler does to attach and detach. CUPTI_LIBRARY names the library.
static Step attachments(Lane &) {
    void *cupti = dlopen(getenv("CUPTI_LIBRARY"), RTLD_NOW);
    auto subscribe = (int (*)(void **, void (*)(), void *))dlsym(cupti, "cuptiSubscribe");
    auto finalize = (int (*)())dlsym(cupti, "cuptiFinalize");
    return [=] {
        void *subscriber;
        expect(subscribe(&subscriber, [] {}, nullptr) == 0 && finalize() == 0, "CUPTI");
    };
}

static const std::map<std::string, Step (*)(Lane &)> WORKERS = {
    {"launch", launches}, {"heavy", heavy},       {"copy", copies},      {"alloc", allocations},
    {"replay", replays},  {"record", recordings}, {"sporadic", sporadic}, {"nvtx", annotations},
    {"renew", renewals},  {"persistent", requests}, {"backlog", backlog}, {"cupti", attachments},
};

static std::mutex mutex;
static std::condition_variable changed;
static bool running, ending;
static long working, iterations, longest_ns;

static void work(Step (*make)(Lane &)) {
    pthread_setname_np(pthread_self(), "worker");
    Lane lane;
    Step step = make(lane);
    step();
    std::unique_lock lock(mutex);
    for (working--;; working--) {
        if (!running) changed.notify_all();
        changed.wait(lock, [] { return running || ending; });
        if (ending) return;
        working++;
        lock.unlock();
        long began = now_ns();
        step();
        long took = now_ns() - began;
        lock.lock();
        iterations++;
        longest_ns = std::max(longest_ns, took);
    }
}

int main(int argc, char **argv) {
    std::vector<std::thread> threads;
    std::unique_lock lock(mutex);
    for (int i = 2; i < argc; i++) {
        working++;
        threads.emplace_back(work, WORKERS.at(argv[i]));
        changed.wait(lock, [] { return working == 0; });
    }
    lock.unlock();

    sockaddr_un address = {AF_UNIX};
    strncpy(address.sun_path, argv[1], sizeof address.sun_path - 1);
    int control = socket(AF_UNIX, SOCK_STREAM, 0);
    if (connect(control, (sockaddr *)&address, sizeof address) != 0) _exit(2);
    long began = 0;
    for (char command; read(control, &command, 1) == 1;) {
        std::unique_lock lock(mutex);
        running = !running;
        changed.notify_all();
        if (running) {
            began = now_ns();
            iterations = longest_ns = 0;
        } else {
            changed.wait(lock, [] { return working == 0; });
            dprintf(control, "%ld %ld %ld %ld\n", iterations, now_ns() - began, longest_ns, errors.load());
        }
    }
    lock.lock();
    ending = true;
    changed.notify_all();
    lock.unlock();
    for (auto &thread : threads) thread.join();
    return errors != 0;
}

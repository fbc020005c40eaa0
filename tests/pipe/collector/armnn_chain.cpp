// Runs a chain of layers on real Arm NN, with profiling on but the timeline left to the profiler.
// Usage: armnn_chain LAYERS INFERENCES PAUSE_MS. Any call that fails ends it with an exception.
#include <armnn/ArmNN.hpp>

#include <chrono>
#include <string>
#include <thread>

using namespace armnn;

// Arm NN has 15 packet buffers, and fails a call that finds none free.
static void LetTheSenderCatchUp(int ms) { std::this_thread::sleep_for(std::chrono::milliseconds(ms)); }

int main(int, char** argv)
{
    IRuntime::CreationOptions options;
    options.m_ProfilingOptions.m_EnableProfiling = true;
    IRuntimePtr runtime = IRuntime::Create(options);
    LetTheSenderCatchUp(500);

    INetworkPtr network = INetwork::Create();
    const TensorInfo info({1, 4}, DataType::Float32);
    IConnectableLayer* last = network->AddInputLayer(0, "input");
    for (int index = 0, count = std::stoi(argv[1]); index <= count; ++index) {
        const std::string name = "sigmoid" + std::to_string(index);
        IConnectableLayer* next = index < count ? network->AddActivationLayer({}, name.c_str())
                                                : network->AddOutputLayer(0, "output");
        last->GetOutputSlot(0).SetTensorInfo(info);
        last->GetOutputSlot(0).Connect(next->GetInputSlot(0));
        last = next;
    }
    NetworkId id;
    runtime->LoadNetwork(id, Optimize(*network, {Compute::CpuRef}, runtime->GetDeviceSpec()));

    float in[4] = {1, 2, 3, 4}, out[4];
    for (int left = std::stoi(argv[2]); left > 0; --left) {
        LetTheSenderCatchUp(std::stoi(argv[3]));
        runtime->EnqueueWorkload(id, {{0, ConstTensor(info, in)}}, {{0, Tensor(info, out)}});
    }
    LetTheSenderCatchUp(300);
}

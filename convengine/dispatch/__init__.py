"""From a call on arrays to the launch of a kernel.

`convengine.conv` is `Passes.conv` on the default Engine, which hands the call to `Dispatcher._call`:

1. The fast path (_fast_path.c) runs a call that has been seen before entirely in C, if it can.
2. Otherwise `call_key.identify` gives the call's key, which finds its Launch in an LRU cache.
3. On a miss, `request.examine` validates the arguments and describes them as a Problem. `Planner.program`
   selects and builds a kernel for that, and a new Launch binds the kernel to such calls.
4. `Launch.run` allocates the result and the workspace, and calls the kernel on the arrays' addresses.
"""

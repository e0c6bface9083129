/* Has a process that has no agent take turns: a script, or a kernel in its first cell.
 *
 * NVIDIA's driver loads the library that CUDA_INJECTION64_PATH names, and calls
 * InitializeInjection inside the first cuInit. No call to the driver works there yet.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>
#include <stdbool.h>
#include <stdlib.h>

bool join_guard(const char *name); /* In wait_for_room.c. */
bool attach(void);                 /* In allocator_hooks.c. */

/* It gets `library`, this file's path. Only an interrupt comes out of it. */
static const char START[] =
    "try:\n"
    "    import os, sys\n"
    "    if sys.version_info >= (3, 8):\n"
    "        package = sys.modules['_gpu_guard_script'] = type(sys)('_gpu_guard_script')\n"
    "        package.__path__ = [os.path.dirname(os.fsdecode(library))]\n"
    "        __import__('_gpu_guard_script.script').script.start(library)\n"
    "except Exception:\n"
    "    pass\n";

/* Python's functions are looked up, so that one build serves every version, and other programs. */
static void *of_python(const char *name) { return dlsym(RTLD_DEFAULT, name); }

static int start_in_python(void *library) {
    enum { FILE_INPUT = 257 };
    void *(*build)(const char *, ...) = of_python("Py_BuildValue");
    void *(*module)(const char *) = of_python("PyImport_AddModule");
    void *(*run)(const char *, int, void *, void *, void *) = of_python("PyRun_StringFlags");
    void (*release)(void *) = of_python("Py_DecRef");
    if (!build || !module || !run || !release) return 0;
    /* Not the builtins of the code that this interrupts. A named tuple's constructor has none. */
    void *names = build("{s:y,s:O}", "library", library, "__builtins__", module("builtins"));
    void *result = names ? run(START, FILE_INPUT, names, names, NULL) : NULL;
    release(result), release(names);
    return result ? 0 : -1;
}

/* Waiting for the GIL in here could deadlock with a thread that has it and calls CUDA. So Python's
 * main thread is asked to make the call when it next runs, as it does for a signal. */
static void hook_python(void) {
    int (*is_running)(void) = of_python("Py_IsInitialized");
    int (*call_soon)(int (*)(void *), void *) = of_python("Py_AddPendingCall");
    Dl_info library;
    bool is_python_3 = of_python("PyBytes_FromString");
    if (is_python_3 && is_running && is_running() && call_soon && dladdr(hook_python, &library))
        call_soon(start_in_python, (void *)library.dli_fname);
}

static void end_by_interrupt(void) { signal(SIGINT, SIG_DFL), raise(SIGINT); }

/* Reports an uncaught error through `hook`, the earlier sys.excepthook.
 *
 * After Ctrl+C in a wait, PyTorch's error can get here before Python has noticed the interrupt,
 * which would then strike while that error is printed. So the interrupt is reported in its place.
 * This is in C because a hook in Python would be interrupted at its first line. */
void report_uncaught(void *hook, bool has_prompt, void *kind, void *error, void *traceback) {
    int (*check_signals)(void) = of_python("PyErr_CheckSignals");
    int (*is_raised)(void *) = of_python("PyErr_ExceptionMatches");
    int (*at_exit)(void (*)(void)) = of_python("Py_AtExit");
    void (*clear)(void) = of_python("PyErr_Clear");
    void *(*call)(void *, ...) = of_python("PyObject_CallFunctionObjArgs");
    if (check_signals()) {
        kind = *(void **)of_python("PyExc_KeyboardInterrupt");
        if (!is_raised(kind)) return; /* The script's own handler has raised something else. */
        clear();
        if (!(error = call(kind, NULL))) return;
        /* As Python would, so that a shell's loop ends too. At a prompt, the session goes on. */
        if (!has_prompt) at_exit(end_by_interrupt);
    }
    call(hook, kind, error, traceback, NULL);
}

int InitializeInjection(void) {
    const char *socket = getenv("JUPYTER_GPU_GUARD_SOCKET");
    if (socket && join_guard(socket)) {
        attach();
        hook_python();
    }
    return 1;
}

# The values that openapi.yaml refers to. The server validates request bodies against these.

Size: { type: [integer, 'null'], minimum: 0 }
Time: { type: [string, 'null'], format: date-time }
Text: { type: [string, 'null'] }
Texts: { type: array, items: { type: string } }
ParkMethod: { type: string, enum: [tensors, driver] }
Action: { type: string, enum: [release, drop, park, resume, restart, shutdown, end, ask] }

Error:
  type: object
  required: [message]
  properties:
    message: { type: string }
    reason: { $ref: '#/Text', description: 'For scripts: `busy`, `needs_force`, `in_progress`, `no_room`…' }

Finding:
  type: object
  required: [cause, summary, holders, evidence, remedies, candidates, observed_at]
  properties:
    cause: { type: string, description: The causes are listed in docs/errors.md }
    summary: { type: string }
    holders: { $ref: '#/Texts', description: Ids of the holders that the evidence blames }
    evidence: { $ref: '#/Texts' }
    remedies: { type: array, items: { $ref: '#/Remedy' }, description: Gentlest first }
    candidates:
      description: Where the evidence does not decide, the possible causes
      type: array
      items:
        type: object
        required: [cause, check]
        properties: { cause: { type: string }, check: { type: string } }
    observed_at: { $ref: '#/Time' }
    shortage:
      description: The room whose lack it is about. A kernel's findings follow that, and so do their remedies
      type: [object, 'null']
      required: [gpu, needed_bytes, opening, over]
      properties:
        gpu: { type: string }
        needed_bytes: { type: integer, description: 'In all, with what the kernel has' }
        opening: { type: string, description: The part of the summary that names nobody }
        over: { type: boolean, description: There is room now }
OptionalFinding: { oneOf: [{ $ref: '#/Finding' }, { type: 'null' }] }
Remedy:
  type: object
  required: [kind, label]
  properties:
    kind:
      description: An action on `holder`, a choice for the kernel, waiting for room, or text
      enum: [release, drop, park, resume, restart, shutdown, end, ask, use_gpu, grow_on_demand, wait, command, advice]
    label: { type: string }
    holder: { $ref: '#/Text' }
    gpu: { $ref: '#/Text', description: The UUID to use or to wait for }
    names: { $ref: '#/Texts', description: Variables to drop }
    history: { type: boolean, description: Drop the history too }
    needed_bytes: { $ref: '#/Size', description: Free memory to wait for }
    command: { $ref: '#/Text', description: A shell command to copy. Nothing runs it }
    pids: { type: array, items: { type: integer }, description: The processes to end }
    method: { oneOf: [{ $ref: '#/ParkMethod' }, { type: 'null' }], description: How to park }
    also: { type: array, items: { $ref: '#/Remedy' }, description: 'Actions that it takes too, and first, to be enough' }

State:
  type: object
  required: [status, stale_since, problem, gpus, holders]
  properties:
    status: { enum: [ok, stale, unavailable] }
    stale_since: { $ref: '#/Time', description: When the figures of a stale state were read }
    problem: { $ref: '#/OptionalFinding' }
    gpus: { type: array, items: { $ref: '#/Gpu' } }
    holders: { type: array, items: { $ref: '#/Holder' }, description: Biggest first }
    driver_version: { $ref: '#/Text' }
    cuda_version: { $ref: '#/Text', description: The newest CUDA that the driver supports }
    budget_bytes: { $ref: '#/Size', description: This user's advisory budget on a JupyterHub }
    waiting: { type: array, items: { $ref: '#/Waiter' }, description: 'The needs of all your servers and commands here, first in line first' }
    reserved: { type: array, items: { $ref: '#/Reservation' }, description: Room that was granted and is not yet in use }
Waiter:
  type: object
  required: [label, kernel_id, needed_bytes, gpu, shortfall_bytes, place, holders, summary]
  properties:
    label: { type: string }
    kernel_id: { $ref: '#/Text', description: Null for a command }
    needed_bytes: { type: integer }
    gpu: { $ref: '#/Text', description: Null while its GPU cannot be read }
    shortfall_bytes: { type: integer, description: What must come free for it and for those before it }
    place: { type: [integer, 'null'], description: 'In its GPU''s line, from 1. Null while that much cannot come free' }
    holders: { $ref: '#/Texts', description: Ids of the holders that it waits for }
    summary: { type: string }
Reservation:
  type: object
  required: [label, gpu, bytes, holder_id]
  properties:
    label: { type: string }
    gpu: { type: string }
    bytes: { type: integer }
    holder_id: { $ref: '#/Text' }
Gpu:
  type: object
  required: [uuid, index, name, total_bytes, used_bytes, free_bytes, unattributed_bytes, utilization_percent, problem]
  properties:
    uuid: { type: string }
    index: { type: integer }
    name: { type: string }
    total_bytes: { $ref: '#/Size' }
    used_bytes: { $ref: '#/Size', description: Holders plus unattributed }
    free_bytes: { $ref: '#/Size' }
    unattributed_bytes: { $ref: '#/Size' }
    utilization_percent: { type: [integer, 'null'], minimum: 0, maximum: 100 }
    problem: { $ref: '#/OptionalFinding' }
    note: { $ref: '#/Text', description: What the unattributed memory probably is }
    suspects:
      type: array
      items: { type: string }
      description: Where the driver gives no sizes, the ids of the holders that probably have most of the unattributed memory
    overcounted: { type: boolean, description: The holders add up to more than is used }
    unified: { type: boolean, description: The GPU shares host RAM and the figures are the host's }
    exclusive: { type: boolean, description: The GPU takes one process at a time }
    mig_path: { $ref: '#/Text', description: The older name of a slice }
    mig_listed: { type: boolean, description: CUDA lists more than the first slice }
    mig: { type: boolean, description: A MIG slice }
    mps: { type: boolean, description: Shared through MPS }
    asleep: { type: boolean, description: Powered down and left so }
    pci_bus_id: { $ref: '#/Text' }
    compute_capability: { $ref: '#/Text' }
    cuda_rank: { type: [integer, 'null'], description: Its place in CUDA's default order where models differ }
Usage:
  type: object
  required: [gpu, bytes, basis]
  properties:
    gpu: { type: string }
    bytes: { $ref: '#/Size' }
    basis: { enum: [driver, lower_bound, unknown], description: A lower bound is the framework's own figure }
Holder:
  type: object
  required: [id, kind, label, kernel_id, state, idle_since, bytes, pids, usage, actions]
  properties:
    id: { type: string, description: 'URL-safe, and never comes to mean another process' }
    kind: { enum: [kernel, terminal, leftover, process, desktop, other_user] }
    label: { type: string }
    kernel_id: { $ref: '#/Text' }
    state: { enum: [busy, idle, parked, lost, unknown], description: A kernel is lost when its restore has failed for good }
    idle_since: { $ref: '#/Time' }
    bytes: { $ref: '#/Size' }
    pids: { type: array, items: { type: integer }, description: Its processes on a GPU }
    usage: { type: array, items: { $ref: '#/Usage' } }
    actions:
      description: What would be accepted now. Restart, shutdown and end need `force` unless it is idle
      type: array
      items: { $ref: '#/Action' }
    peak_bytes: { $ref: '#/Size' }
    origin: { $ref: '#/Text', description: The notebook or terminal that a leftover came from }
    terminal: { $ref: '#/Text', description: A terminal's name in Jupyter's own API }
    user: { $ref: '#/Text', description: Another user's name unless they are anonymous }
    note: { $ref: '#/Text', description: 'Why release cannot help, or how a model server unloads' }
    progress: { $ref: '#/Text', description: The step of an action that is under way }
    memory: { oneOf: [{ $ref: '#/FrameworkMemory' }, { type: 'null' }] }
    kernel: { oneOf: [{ $ref: '#/KernelTraits' }, { type: 'null' }] }
    jobs: { type: array, items: { $ref: '#/Job' }, description: 'A terminal''s GPU processes, or a kernel''s child ones, largest first' }
    reach: { type: array, items: { enum: [agent, signal, hub, outside] }, description: 'How it can be acted on. An `outside` kernel gets the agent, and its `kernel`, when it is first looked into' }
    under_way: { oneOf: [{ $ref: '#/Action' }, { type: 'null' }] }
FrameworkMemory:
  type: object
  properties:
    frameworks: { $ref: '#/Texts' }
    cache_bytes: { $ref: '#/Size' }
    live_bytes: { $ref: '#/Size' }
    releasable_bytes: { $ref: '#/Size', description: About what release would free }
    preallocated: { type: boolean, description: A framework took a pool up front }
    managed: { type: boolean, description: Some of it is managed memory }
    movable_bytes: { type: integer, description: About what parking by tensors would free }
    by_gpu: { type: array, items: { $ref: '#/GpuMemory' }, description: A GPU that is missing has none }
GpuMemory:
  type: object
  required: [gpu, cache_bytes, live_bytes, releasable_bytes]
  properties:
    gpu: { type: string }
    cache_bytes: { $ref: '#/Size' }
    live_bytes: { type: integer }
    releasable_bytes: { $ref: '#/Size' }
    movable_bytes: { type: integer }
    is_complete: { type: boolean, description: A framework uses this GPU and reports all of its pool there }
KernelTraits:
  type: object
  properties:
    paths: { $ref: '#/Texts', description: Its notebooks or consoles }
    is_console: { type: boolean }
    connections: { type: integer, description: Open tabs and other clients }
    running_cell: { type: boolean }
    grow_on_demand: { type: boolean }
    pinned: { type: boolean, description: Left alone by whatever acts without a person naming it }
    remote: { type: boolean, description: It runs on another machine }
    resume_needs: { type: array, items: { $ref: '#/Usage' }, description: Free memory that a parked kernel needs }
    park_refusal: { $ref: '#/Text', description: Why the driver cannot park it even with `allow_park` on }
    may_park: { type: boolean, description: '`allow_park` is on' }
    needs_park_consent: { type: boolean, description: "The driver could park it, and only the user's consent is missing" }
    park_consent: { type: boolean, description: 'The idle policy, an admin or a turn may use the driver on it' }
    tensors_refusal: { $ref: '#/Text', description: Why its tensors cannot be moved }
    background_work:
      type: array
      items: { type: string }
      description: Its threads, timers, tasks and callbacks that could use parked tensors. Moving tensors then needs a `confirmation`
    park_methods: { type: array, items: { $ref: '#/ParkMethod' }, description: 'Those that would work while it is idle, gentlest first' }
    parked_by: { oneOf: [{ $ref: '#/ParkMethod' }, { type: 'null' }] }
    stays: { $ref: '#/Text', description: What is still on the GPU while its tensors are parked }
    resume_refusal: { $ref: '#/Text', description: Why it cannot resume now }
    serving: { type: boolean, description: 'It listens on a port of its own, and is left alone like a pinned one' }
    cell_waits: { type: boolean, description: A cell is held at its gate }
    guarded_elsewhere: { type: boolean, description: 'Another guard, such as `watch`, has this outside kernel, and requests are passed on to it' }
Job:
  type: object
  required: [pid, name, usage]
  properties:
    pid: { type: integer }
    name: { type: string }
    usage: { type: array, items: { $ref: '#/Usage' } }
Variable:
  type: object
  required: [name, type, bytes, shared_with]
  properties:
    name: { type: string }
    type: { type: string }
    bytes: { type: integer }
    shared_with: { $ref: '#/Texts', description: Other names that hold the same memory }
    graph_bytes: { type: integer, description: The part that its autograd graph has saved }
    role: { enum: [weights, optimizer, null] }
    kept_by: { $ref: '#/Text', description: 'What else keeps it, so that dropping it would not free it' }
HolderDetails:
  type: object
  required: [processes, variables, variables_note, history_bytes]
  properties:
    processes:
      type: array
      items:
        type: object
        required: [pid, name, bytes]
        properties: { pid: { type: integer }, name: { type: string }, bytes: { $ref: '#/Size' } }
    variables: { type: array, items: { $ref: '#/Variable' }, description: Largest first }
    variables_note: { $ref: '#/Text', description: Why the list is missing or incomplete }
    history_bytes: { $ref: '#/Size', description: Kept alive only by `Out` and the last traceback }
    parts: { type: array, items: { $ref: '#/Part' }, description: They add up to a kernel's usage on each GPU }
Part:
  type: object
  required: [gpu, kind, bytes, reference, detail]
  properties:
    gpu: { type: string }
    kind:
      description: Release frees `cache`, and cannot free `kept_cache`
      enum: [variables, graphs, history, cache, kept_cache, other, children, context]
    bytes: { type: integer }
    reference: { enum: [module, frozen, unreached, unsearched, null], description: What holds an `other` }
    detail: { $ref: '#/Text' }
History:
  type: object
  required: [interval_seconds, gpus]
  properties:
    interval_seconds: { type: number }
    gpus:
      type: object
      additionalProperties:
        type: array
        items:
          type: object
          required: [at, used_bytes, utilization_percent]
          properties:
            at: { $ref: '#/Time' }
            used_bytes: { $ref: '#/Size' }
            utilization_percent: { type: [integer, 'null'] }

ActionRequest:
  type: object
  additionalProperties: false
  properties:
    force: { type: boolean, description: 'Restart, shut down or end a holder that is not idle' }
    names: { type: array, maxItems: 100, items: { type: string, maxLength: 1000 }, description: Variables to drop }
    history: { type: boolean, description: Drop `Out` and the last traceback }
    dry_run: { type: boolean, description: 'Change nothing, and answer with the `Cost` of a release, drop, park, restart, shutdown or end' }
    confirmation: { type: string, maxLength: 100, description: 'From a `Cost`. If that no longer holds, the action is refused as `changed`' }
    method: { $ref: '#/ParkMethod', description: 'How to park. The default is `tensors` where that works, and otherwise `driver` where that is allowed' }
    ask_first: { type: boolean, description: 'Refuse a release that would delete the only copy of a model, unless it has the `confirmation`' }
    caches_only: { type: boolean, description: Release without letting go of an out-of-memory traceback }
    pids:
      description: End these GPU processes of the holder, with their children, and no others. A kernel needs it
      type: array
      minItems: 1
      maxItems: 1000
      items: { type: integer }
    note: { type: string, maxLength: 200, description: Sent to the owner with `ask` }
Outcome:
  type: object
  required: [freed_bytes, message]
  properties:
    freed_bytes: { $ref: '#/Size', description: Measured by the driver }
    message: { type: string }
Cost:
  type: object
  required: [freed_bytes, message, question, consequences, confirmation]
  properties:
    freed_bytes: { $ref: '#/Size', description: About what would come free }
    message: { type: string, description: What would be lost }
    question: { type: string }
    consequences: { $ref: '#/Texts', description: The sentences of the message }
    confirmation: { type: string }
    working: { type: boolean, description: The action needs `force` }
    variables: { type: array, items: { $ref: '#/Variable' }, description: The GPU variables that would be lost }
    names: { $ref: '#/Texts', description: What a drop would delete }
    history: { type: boolean }
    jobs: { type: array, items: { $ref: '#/Job' }, description: The processes that would stop }
    wider:
      description: A drop of these names together with all that shares their memory
      oneOf: [{ $ref: '#/Cost' }, { type: 'null' }]

Kernel:
  type: object
  required: [warning, diagnosis]
  properties:
    warning: { $ref: '#/OptionalFinding', description: The standing start warning }
    diagnosis: { $ref: '#/OptionalFinding', description: The latest error or crash explained }
    explanations:
      description: The findings about its cells, until each cell runs again
      type: array
      items:
        type: object
        required: [id, source, execution_count, finding]
        properties:
          id: { type: string }
          source: { type: string }
          execution_count: { type: [integer, 'null'] }
          finding: { $ref: '#/Finding' }
    crashed: { type: boolean, description: The diagnosis explains why the previous launch died }
    on_cpu: { type: boolean, description: The diagnosis says why an imported framework will run on the CPU }
    diagnosis_dismissed: { type: boolean, description: The user has closed this diagnosis }
    waiting: { $ref: '#/OptionalFinding', description: 'What is in the way of its wait, or of a cell that waits for it to resume' }
    wait:
      description: Its need, until the cell that it is for has started
      type: [object, 'null']
      required: [kind, needed_bytes, summary, granted, holds, cell_waits, cell_id]
      properties:
        kind: { enum: [cell, restore, allocation] }
        needed_bytes: { type: integer }
        summary: { $ref: '#/Text', description: Its place and whom it waits for. Null when nothing is in its way }
        granted: { type: boolean }
        holds: { type: boolean, description: Otherwise a client is to run its cells once it is granted }
        cell_waits: { type: boolean, description: A cell is held at its gate }
        may_run_parked: { type: boolean, description: That cell can run without the GPU }
        cell_id: { $ref: '#/Text', description: The `cellId` in that cell's metadata }
        source: { $ref: '#/Text', description: The code of the cell whose allocation waits }
    turn:
      description: Who gave way for its latest cell that needed room
      type: [object, 'null']
      required: [message, source]
      properties: { message: { type: string }, source: { type: string, description: That cell's code } }
    holder_id: { type: string, description: Changes with each launch }
    wants_gpu: { type: boolean, description: 'It imported a GPU framework, or its notebook used a GPU before' }
    warning_seen: { type: boolean, description: A client has shown this warning }
    muted: { type: boolean, description: Never show the warning for this notebook }
    pinned: { type: boolean }
    grow_on_demand: { type: boolean }
    last_peak_bytes: { $ref: '#/Size', description: The notebook's peak on one GPU last time }
    gpus: { $ref: '#/GpuChoice' }
    allowed_gpus: { $ref: '#/Texts', description: UUIDs that can be chosen }
    visible_gpus:
      description: 'UUIDs in CUDA''s order, so the first is `cuda:0`. Null when that order is unknown'
      type: [array, 'null']
      items: { type: string }
    choice_overridden: { type: boolean, description: The notebook's code set `CUDA_VISIBLE_DEVICES` itself }
    needs_restart: { type: boolean, description: A choice came too late for this launch }
    choice_pending: { type: boolean, description: A choice waits for the running cell to end }
GpuChoice:
  description: UUIDs, where an empty list means no GPU; the freest at each launch; or the server's default
  oneOf:
    - { type: array, maxItems: 64, uniqueItems: true, items: { type: string, maxLength: 100 } }
    - { enum: [freest, default] }
KernelChange:
  type: object
  additionalProperties: false
  properties:
    gpus: { $ref: '#/GpuChoice' }
    grow_on_demand: { type: boolean }
    muted: { type: boolean }
    pinned: { type: boolean }
    warning_seen: { type: boolean }
    diagnosis_dismissed: { type: boolean }
    explanation_dismissed: { type: string, maxLength: 100, description: The id of an explanation to forget }
    saved_as: { type: string, maxLength: 4096, pattern: '^[^\x00]*$', description: 'The path of a copy of the notebook, which gets the same choices' }
Nothing: { type: object, additionalProperties: false }
WaitRequest:
  type: object
  required: [needed_bytes]
  additionalProperties: false
  properties:
    needed_bytes: { type: integer, minimum: 1, maximum: 1125899906842624 }
    gpu: { type: string, maxLength: 100, description: A UUID. The default is the kernel's `cuda:0` }
    hold:
      description: False for a kernel without the agent. Nothing is held, and the client runs its cells once `wait.granted`
      type: boolean
CellOutput:
  type: object
  required: [text]
  additionalProperties: false
  properties:
    text: { type: string, maxLength: 65536, description: 'The end of what it printed, then its error' }
    source: { type: string, maxLength: 65536, description: The cell's code }
    execution_count: { type: [integer, 'null'], description: Of that run of the cell }

DoctorReport:
  type: object
  required: [checks, report]
  properties:
    checks:
      type: array
      items:
        type: object
        required: [name, status, detail, finding]
        properties:
          name: { type: string }
          status: { enum: [ok, warning, fault, unknown] }
          detail: { type: string }
          finding: { $ref: '#/OptionalFinding' }
    report: { type: string, description: 'Text for a bug report, without tokens or home paths' }

Preferences:
  type: object
  required: [version, allow_park, grow_on_demand, locked]
  properties:
    version: { type: string, description: Of the server extension }
    allow_park: { type: boolean }
    grow_on_demand: { type: boolean }
    take_turns: { type: boolean }
    park_consent: { type: boolean, description: 'The owner lets the driver park kernels unasked. On a Hub, the setting `allow_park` does not stand for it' }
    pin_timeout: { type: [number, 'null'], description: Idle seconds after which a pin no longer keeps memory from a Hub's other users }
    locked: { $ref: '#/Texts', description: Those that the server's settings or the Hub fix }
    park_proof:
      description: Whether parking a disposable process worked with this driver and these GPUs
      enum: [untested, testing, passed, failed]
    idle_policy:
      description: Null when it is off
      type: [object, 'null']
      properties:
        timeout_seconds: { type: number }
        action: { type: string }
        dry_run: { type: boolean }
        needs_consent: { type: boolean, description: 'Only the driver could park one of the idle kernels, and `park_consent` is missing' }
PreferencesChange:
  type: object
  additionalProperties: false
  properties:
    allow_park: { type: boolean }
    grow_on_demand: { type: boolean }
    take_turns: { type: boolean }
    park_consent: { type: boolean, description: 'Like `allow_park`, but on a Hub it can be taken back while that is locked' }

JournalEntry:
  description: Also sent as the Jupyter event `urn:jupyter-gpu-guard:action:v1`
  type: object
  required: [id, at, action, result, holder, label, kernel_id, actor, why, freed_bytes, message]
  properties:
    id: { type: string }
    at: { type: string, format: date-time }
    action: { type: string, description: 'An action, or `notify`' }
    result:
      description: A notice announces what the idle policy will do after its grace period
      enum: [done, failed, notice, dry_run]
    holder: { type: string }
    label: { type: string }
    kernel_id: { $ref: '#/Text' }
    paths: { $ref: '#/Texts', description: The kernel's notebooks }
    actor: { type: string, description: Who asked }
    why: { enum: [request, cell, idle_policy, hub_request, turn] }
    other_user: { type: boolean, description: 'It was for another user of the Hub, whom `actor` names' }
    freed_bytes: { $ref: '#/Size' }
    message: { type: string }

MemoryRequest:
  type: object
  required: [id, at, asker, owner, gpus, note, answer, message]
  properties:
    id: { type: string }
    at: { type: string, format: date-time }
    asker: { type: string }
    owner: { type: string }
    gpus: { $ref: '#/Texts' }
    note: { type: string }
    answer: { enum: [release, park, keep, null] }
    message: { $ref: '#/Text', description: What came of the answer }
    choices: { type: array, items: { enum: [release, park, keep] }, description: 'For its owner, the answers that would give something back now, and `keep`' }
Answer:
  type: object
  required: [answer]
  additionalProperties: false
  properties: { answer: { enum: [release, park, keep] } }

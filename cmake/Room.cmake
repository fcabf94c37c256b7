# dpo_room(NAME FOLDER [PUBLIC libraries] [PRIVATE libraries]): a library of the .cpp files in one folder.
function(dpo_room name folder)
  cmake_parse_arguments(ROOM "" "" "PUBLIC;PRIVATE" ${ARGN})
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  add_library(${name} STATIC ${sources})
  target_link_libraries(${name} PUBLIC dpo_common ${ROOM_PUBLIC} PRIVATE ${ROOM_PRIVATE})
endfunction()
